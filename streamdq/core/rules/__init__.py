"""The keywords of a rule file. Each is one class, registered under the `streamdq.rules` entry point."""
