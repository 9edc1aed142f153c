"""The model that the SDK and the server share, so that both refuse the same input alike."""
