"""What runs inside a training process. Nothing here imports torch; it uses the torch that the program imported."""
