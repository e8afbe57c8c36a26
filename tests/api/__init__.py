"""The server as its clients see it. Only test_serving.py starts Ray: the rest run the API in this process."""
