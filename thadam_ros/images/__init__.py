"""Images: their pixels, finding them in a source, and video."""
