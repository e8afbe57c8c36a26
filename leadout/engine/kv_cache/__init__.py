"""The KV cache: pages, sliding windows, recurrent state and their sizes."""
