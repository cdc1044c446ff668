"""The suite behind `tilewright bench`: its cases, the peer libraries, the measurement and the chart."""
