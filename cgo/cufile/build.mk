# The drop-in libcufile, and the program that tests it.

CUFILE_FLAGS := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -pthread
# A directory of its own, so that it shadows NVIDIA's library only for programs that ask.
CUFILEDIR = $(LIBDIR)/peerlane

.PHONY: install-cufile abi-check-cufile cufile-tests

build: build/cufile/libcufile.so
install: install-cufile
abi-check: abi-check-cufile
test e2e: cufile-tests

build/cufile/libcufile.so: build/cufile/libcufile.so.0
	ln -sf libcufile.so.0 $@

# Built or installed, it lies one level below libpeerlane. Its fork handlers and summary must outlast dlclose.
build/cufile/libcufile.so.0: $(wildcard cgo/cufile/*) cgo/peerlane.h | build/libpeerlane.so
	@mkdir -p $(@D)
	$(CC) $(CUFILE_FLAGS) $(CPPFLAGS) $(CFLAGS) -fPIC -shared -o $@ $(filter %.c,$^) $(LDFLAGS) -Lbuild -lpeerlane -ldl \
		-Wl,-soname,libcufile.so.0,--version-script=cgo/cufile/exports.map,-Bsymbolic,-z,nodelete,-z,defs,-rpath,'$$ORIGIN/..'

install-cufile: $(call if_go,build/cufile/libcufile.so) install-library
	install -D -t '$(DESTDIR)$(CUFILEDIR)' build/cufile/libcufile.so.0
	ln -sf libcufile.so.0 '$(DESTDIR)$(CUFILEDIR)/libcufile.so'
	install -D -m 644 -t '$(DESTDIR)$(INCLUDEDIR)/peerlane' cgo/cufile/cufile.h
	$(call install_pc,cgo/cufile/peerlane-cufile.pc.in)

abi-check-cufile: build/cufile/libcufile.so | cxx-setup
	$(CC) $(CUFILE_FLAGS) -Werror -fsyntax-only cgo/cufile/*.c
	CC='$(CC)' CXX='$(CXX)' tests/abi/cufile_check.sh

# CUFILE_HEADER is nvidia, own or, by default, nvidia where it can be fetched.
cufile-tests: build/cufile/libcufile.so
	CC='$(CC)' tests/cufile/build.sh $(CUFILE_HEADER)
