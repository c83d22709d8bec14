# make wheel   the Python package with the libraries inside, in build/, for every x86-64 Linux with glibc 2.28 or later

.PHONY: wheel wheel-libraries

# python-build works in a copy of the source, so the libraries in build/ stay as they are.
# gcc would look among the host's libraries before the sysroot's, but for -B.
wheel: setup
	@scripts/setup.sh packages binutils:strip
	rm -rf build/wheel-work '$(PACKAGE_DIR)'/peerlane-*.whl
	env=$$(scripts/fetch.sh wheel)/env && sysroot=$$env/x86_64-conda-linux-gnu/sysroot && \
		MAKEFLAGS= CC="$(CC) --sysroot=$$sysroot -B$$sysroot/usr/lib64" PEERLANE_WHEEL_PLATFORM=manylinux_2_28_x86_64 \
		"$$env/bin/python" -I -m build --no-isolation --outdir build/wheel-work
	install -D -m 644 -t '$(PACKAGE_DIR)' build/wheel-work/*.whl
	rm -r build/wheel-work

# What hooks.py puts into a wheel.
wheel-libraries: build/libpeerlane.so
	rm -rf build/$@
	install -D -s -t build/$@ build/$(LIB_SONAME) build/libpeerlane-core.so
	packaging/licenses.sh >build/$@/copyright
