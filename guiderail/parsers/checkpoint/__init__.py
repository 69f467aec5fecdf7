"""What a checkpoint's small files hold: configuration, vocabulary and chat template."""
