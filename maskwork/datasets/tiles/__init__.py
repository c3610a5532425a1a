"""Images that are larger than the model: where tiles lie, how they are read, and how their outputs are joined."""
