# cascade-hqp synthesize hub_datasets/flux_coco --out flux-coco
title: FluxCOCO (rebuilt)
card: README.md
count: 80000
language_model: meta-llama/Meta-Llama-3-8B-Instruct
image_model: black-forest-labs/FLUX.1-schnell
annotator: IDEA-Research/grounding-dino-base

classes: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
  parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
  handbag, tie=necktie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove,
  skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple,
  sandwich, orange=orange fruit, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed,
  dining table, toilet, tv=television, laptop, mouse=computer mouse, remote=remote control, keyboard,
  cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear,
  hair drier=hair dryer, toothbrush,
]

# The paper gives no class counts for FluxCOCO. These are FluxVOC's weights, on classes that we judge
# frequent in COCO. The other classes are the rare tier, with weight 1.
tiers:
  common: {weight: 13.5, classes: [person]}
  moderate:
    weight: 2.2
    classes: [car, truck, traffic light, bench, handbag, bottle, cup, bowl, chair, dining table, book]
