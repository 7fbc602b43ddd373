# Installing. Both ways give one layout, which tools/installed.sh relies on:
#   bin/taper  share/lua/5.1/taper/  lib/lua/5.1/libtaper.so  lib/lua/5.1/taper/ (fetched packages that the system lacks)
.PHONY: install install-lua uninstall rock rockspec
PREFIX ?= /usr/local
BINDIR = $(PREFIX)/bin
LUADIR = $(PREFIX)/share/lua/5.1
LUALIBDIR = $(PREFIX)/lib/lua/5.1
ROCKSPEC := $(wildcard taper-*.rockspec)
VERSION := $(word 2,$(subst -, ,$(ROCKSPEC)))

# The search path's second entry serves C programs, which reach the library through the link in lib/.
$(BUILD)/install/libtaper.so: RPATH := $$ORIGIN/taper:$$ORIGIN/lua/5.1/taper

install-lua: all $(BUILD)/install/libtaper.so
	rm -rf "$(DESTDIR)$(LUADIR)/taper" "$(DESTDIR)$(LUALIBDIR)/taper"
	install -d "$(DESTDIR)$(LUADIR)"
	cp -R lua/taper $(BUILD)/lua/taper "$(DESTDIR)$(LUADIR)"
	install -D $(BUILD)/install/libtaper.so "$(DESTDIR)$(LUALIBDIR)/libtaper.so"
	install -D tools/installed.sh "$(DESTDIR)$(BINDIR)/taper"
	tools/bundle.sh $(DEPS) "$(DESTDIR)$(LUALIBDIR)/taper"

install: install-lua
	ln -sf lua/5.1/libtaper.so "$(DESTDIR)$(PREFIX)/lib/libtaper.so"
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" core/taper.h
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include/taper" core/taper/*.h
	install -d "$(DESTDIR)$(PREFIX)/lib/pkgconfig"
	sed 's/@VERSION@/$(VERSION)/' tools/taper.pc > "$(DESTDIR)$(PREFIX)/lib/pkgconfig/taper.pc"

uninstall:
	cd "$(DESTDIR)$(PREFIX)" && rm -rf bin/taper share/lua/5.1/taper lib/lua/5.1/taper lib/lua/5.1/libtaper.so \
		lib/libtaper.so lib/pkgconfig/taper.pc include/taper.h include/taper

# In two steps, since with --pack-binary-rock LuaRocks 3.8 packs another folder than it installs to.
ROCKS := luarocks --lua-version 5.1 --tree $(abspath $(BUILD))/rocks
rock:
	$(ROCKS) make $(ROCKSPEC)
	cd $(BUILD) && $(ROCKS) pack taper

# A rockspec that fetches the source from a git repository, by default this one.
URL ?= git+file://$(CURDIR)
rockspec:
	sed 's|^source = .*|source = { url = "$(URL)" }|' $(ROCKSPEC) > $(BUILD)/$(ROCKSPEC)
