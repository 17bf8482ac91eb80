"""The Sequence service, which searches a client's whole file, and the client that `infer` and `cc` ask it with."""
