"""One adapter for each framework. Only these touch a framework's loops."""
