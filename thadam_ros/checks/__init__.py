"""Finding what is wrong with a recording, or with the present moment, in bounded memory."""
