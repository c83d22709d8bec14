# SPDX-License-Identifier: GPL-2.0
# The C library's header is the one place that states the version.
PEERLANE_VERSION := $(shell sed -n 's/^.define PEERLANE_VERSION_[A-Z]* //p' $(dir $(lastword $(MAKEFILE_LIST)))../cgo/peerlane.h | paste -sd.)
