"""What both services share: the listener, the interceptor, access, logs, metrics and the checks of client code."""
