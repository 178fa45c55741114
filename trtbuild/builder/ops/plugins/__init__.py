"""The one adapter from graph ops to `trtbuild_plugins`."""
