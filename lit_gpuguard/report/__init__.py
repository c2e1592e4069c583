"""Writing verdicts, and reading reports, logs and dumps back into evidence."""
