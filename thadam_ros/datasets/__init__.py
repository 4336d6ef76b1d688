"""From raw messages to typed rows: match, decode, identify, explode, extract, time."""
