bench:
  driver: emulator
  fiber: {core_um: 8}
  slm: {input_shape: [8, 8]}
  camera: {frame_shape: [18, 19], offset_px: [0, 0]}
  launch: {offset_um: [0.2, 0], defocus_um: 2}
