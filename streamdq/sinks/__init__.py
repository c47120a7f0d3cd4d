"""Alert destinations. Each type is one class, registered under the `streamdq.sinks` entry point."""
