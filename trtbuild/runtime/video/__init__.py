"""Reading and writing video. Only the modules `decoding` and `writing` import PyAV."""
