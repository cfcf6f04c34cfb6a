"""The measurements that users call."""
