"""Draw episodes and samples as pictures, videos and notebook cells."""
