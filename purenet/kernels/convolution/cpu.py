"""TO TUNE"""

from purenet.kernels.convolution.reference import forward, input_gradient, kernel_gradient
