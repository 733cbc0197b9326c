"""What leaves Rayloom for other programs: pictures and videos."""
