"""PyTorch. Imported only once its objects are met or asked for."""
