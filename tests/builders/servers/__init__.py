"""Servers that stand where a bucket, a web server or the Hub would, on loopback. `builders.remote` has the fixtures."""
