"""What a question is asked of: bags or data folders, and a selection of them."""
