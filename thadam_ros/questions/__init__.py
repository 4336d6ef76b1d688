"""The answer to each question: SQL, signals, aligned tables, TF, images and points."""
