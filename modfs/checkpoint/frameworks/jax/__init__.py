"""JAX. Imported only once its arrays are met or asked for."""
