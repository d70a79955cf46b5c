"""Convert data that earlier releases stored. No other package depends on the legacy layouts."""
