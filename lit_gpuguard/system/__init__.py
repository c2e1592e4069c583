"""Small tools over Linux and the interpreter. They know nothing of training."""
