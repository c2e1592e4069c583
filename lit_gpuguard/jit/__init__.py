"""Extension builds that survive kills and races."""
