"""Networks for pictures and scans."""
