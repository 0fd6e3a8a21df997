"""The hooks that come with the trainer."""
