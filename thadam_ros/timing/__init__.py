"""The one model of a recording's time: its runs, leaps, gaps, clock offsets and grids."""
