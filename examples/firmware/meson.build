project('firmware', 'c', default_options: ['buildtype=plain', 'b_lto=true'])
executable('firmware.elf', 'startup.c', 'sensor.c', 'storage.c', 'console.c', 'main.c',
  link_args: ['-T', meson.current_source_dir() / 'firmware.ld', '-lc_nano', '-lrdimon_nano'])
