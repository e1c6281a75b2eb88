"""The web consoles. They are a view of the functions that the commands call, for people who use no terminal."""
