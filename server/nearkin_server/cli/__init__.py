"""The `nearkin` command. All but `serve` work through the SDK."""
