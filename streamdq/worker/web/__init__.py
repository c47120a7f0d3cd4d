"""The worker's HTTP interface: metrics and health, the API and the console."""
