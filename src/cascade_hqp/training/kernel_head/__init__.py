"""The solve: a class head from one linear system over a frozen network's boxes, and its calibration."""
