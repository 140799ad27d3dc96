# cascade-hqp synthesize hub_datasets/flux_voc --out flux-voc
title: FluxVOC (rebuilt)
card: README.md
count: 10000
language_model: meta-llama/Meta-Llama-3-8B-Instruct
image_model: black-forest-labs/FLUX.1-schnell
annotator: IDEA-Research/grounding-dino-base

classes: [
  aeroplane=airplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable=dining table, dog,
  horse, motorbike=motorcycle, person, pottedplant=potted plant, sheep, sofa, train, tvmonitor=television,
]

# A least-squares fit to each class's share of the instances in Table 2 of the paper.
# The other classes are the rare tier, with weight 1.
tiers:
  common: {weight: 13.5, classes: [person]}
  moderate: {weight: 2.2, classes: [car, chair, dog, pottedplant]}
