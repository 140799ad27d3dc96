from cascade_hqp import (
    CascadeHqpConfig,
    CascadeHqpForObjectDetection,
    CascadeHqpImageProcessor,
    CascadeHqpModel,
    CascadeHqpNanoConfig,
    CascadeHqpNanoForObjectDetection,
)
