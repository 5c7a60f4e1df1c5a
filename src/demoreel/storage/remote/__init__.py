"""Files in buckets, on the Hub and on web servers. Nothing here is imported until such a location is named."""
