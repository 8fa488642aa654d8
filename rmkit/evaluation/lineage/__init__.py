"""Which rewards shaped a model or a data file, and so which can certify it."""
