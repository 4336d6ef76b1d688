"""The capture node. No other package imports rclpy."""
