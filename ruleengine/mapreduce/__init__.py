"""Training and prediction on partitioned data, with threads or Dask."""
