"""The Faust worker that runs gates and serves their metrics."""
