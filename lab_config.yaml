# FiberPilot reads this file from the folder that you run it in, or from --config FILE.
# Every value shown is the default. docs/configuration.md lists all the keys.

# For an SLM and a camera that FiberPilot drives itself, see docs/hardware.md.
# For your own acquisition code, replace the whole `bench` section with this one:
#
# bench:
#   driver: function
#   function: my_rig:measure  # measure() in my_rig.py, beside this file: see docs/your-bench.md
#   input_shape: [26, 26]     # rows and columns of macro-pixels on the SLM
#   full_scale: 65535         # the count at which the camera saturates

bench:
  driver: emulator            # no hardware is touched
  preset: quick               # quick: 25 µm core, 26 × 26 inputs. paper: 50 µm, 51 × 51. large: 105 µm, 110 × 110
  seed: 0                     # another number gives another fiber
  fiber:
    profile: step             # step or graded
  camera:
    polariser: true           # false: both polarisations overlap. splitter: their two images lie side by side
  launch:
    plane: image              # image: the SLM is imaged on the facet. fourier: it is in the lens's back focal plane
    offset_um: [1.0, -0.7]    # how far the beam misses the core's centre, down and across
    tilt_deg: [-0.8, 1.2]
    defocus_um: 8
  # To play a transmission matrix that you measured, in place of the simulated fiber:
  # matrix:
  #   file: my_fiber.npz

model:
  kind: null                  # field, dense (the paper's networks) or ggs. null: the run's own, or field

calibration:
  goal: null                  # held-out speckle correlation at which to stop; null stops once images are near their limit
  most_frames_per_input: null # or give up here. null: 8, or 25 for dense

control:
  rounds: null                # at most; each shows every mask once and refits the Model. null: 3, or 25 for dense
  goal: null                  # measured correlation to reach; null stops when rounds no longer help
  light_weight: 0.003         # raise it to 0.03 or 0.1 for brighter images of lower correlation
  placement: core             # core: fit each target inside the lit core. frame: pixel for pixel

hold:
  alarm: null                 # measured correlation that raises it. null: 0.04 below the first frame's
  rate_hz: 10                 # frames a second, if the bench can keep up
  recover: true               # false only watches, and never changes the mask

retina:                       # the paper's second task, which uses no bench: see docs/retina.md
  preset: quick               # paper: the sizes of its Table 3, which want a GPU
  bottleneck: 9               # numbers that each frame is reduced to

compute:
  device: auto                # CUDA if there is one, else the CPU
