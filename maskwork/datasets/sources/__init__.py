"""Where samples come from. Containers list them, `reading` labels them, and `splitting` cuts sources from that."""
