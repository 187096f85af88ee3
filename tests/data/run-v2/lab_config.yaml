bench:
  driver: emulator
  fiber: {core_um: 4}
  slm: {input_shape: [4, 4]}
  camera: {frame_shape: [10, 10]}
  launch: {offset_um: [0.1, -0.1], defocus_um: 1}
model: {latent: 24}
