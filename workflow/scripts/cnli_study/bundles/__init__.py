"""Bundles: zip files of finished runs, which can be pooled or analysed on another machine."""
