"""The `local-full` and `local-4bit` backends load a checkpoint's own modules into this process."""
