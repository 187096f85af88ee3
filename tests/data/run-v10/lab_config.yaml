bench:
  driver: emulator
  fiber: {core_um: 5}
  slm: {input_shape: [6, 6]}
  camera: {frame_shape: [11, 12], offset_px: [0, 0], polariser: false}
  launch: {offset_um: [0.2, 0], defocus_um: 2}
